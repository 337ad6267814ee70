"""The wire codec, the MQTT client and the outbox."""
