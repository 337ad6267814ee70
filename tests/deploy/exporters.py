"""Stand-ins for the cards' exporters."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def dcgm_scrape(node, *, hot, node_label="hostname"):
    """Labels are those of NVIDIA/dcgm-exporter d5e5f51, internal/pkg/rendermetrics/render_metrics.go.

    Names are from its etc/default-counters.csv. Before that commit, the node's label was `Hostname`.
    """
    fields = {"GPU_TEMP": (60, 88), "SM_CLOCK": (1980, 1110), "XID_ERRORS": (0, 63)}
    return "".join(
        f'DCGM_FI_DEV_{field}{{gpu="{gpu}",UUID="GPU-{gpu}",pci_bus_id="00000000:1{gpu}:00.0",'
        f'device="nvidia{gpu}",modelName="NVIDIA H100",{node_label}="{node}"}} {values[gpu == hot]}\n'
        for field, values in fields.items()
        for gpu in range(8)
    )


@contextlib.contextmanager
def exporter(scrape, **labels):
    """Serves the text, and gives its entry for a file of targets."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(scrape.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield {"targets": [f"127.0.0.1:{server.server_port}"], "labels": labels}
        finally:
            server.shutdown()
