"""Events and captures that arrive over MQTT."""
