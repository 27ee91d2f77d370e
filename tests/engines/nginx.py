"""nginx on loopback, serving a folder over TLS and HTTP/2."""

import contextlib

from tests.support.programs import program, running
from tests.support.servers import free_port

CONFIG = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/log;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl http2;
    ssl_certificate {identity}; ssl_certificate_key {identity};
    root {folder};
    {site}
  }}
}}
"""


@contextlib.contextmanager
def nginx(folder, certificates, site):
    """Yields its URL. `site` holds further directives for the server."""
    config, port, identity = folder / "nginx.conf", free_port(), certificates.identity
    config.write_text(
        CONFIG.format(folder=folder, port=port, identity=identity, site=site)
    )
    with running([program("nginx"), "-e", folder / "log", "-c", config], port):
        yield f"https://127.0.0.1:{port}"
