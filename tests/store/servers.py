"""Servers on loopback: real nginx, and a scripted one for what nginx will not do wrong."""

import contextlib
import datetime
import http.server
import ipaddress
import threading
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tools.loopback import free_port, nginx_cache

USER, PASSWORD = "builder", "s3cret-word"

# /open/ takes anything, /private/ wants the password, and /frozen/ serves /open/ but takes nothing.
LOCATIONS = """
    location /private/ { auth_basic cache; auth_basic_user_file users; }
    location /frozen/ { alias data/open/; dav_methods off; }
"""


@dataclass
class Nginx:
    folder: Path
    port: int

    def url(self, area: str = "open") -> str:
        return f"http://127.0.0.1:{self.port}/{area}"

    def stored(self, section: str, area: str = "open") -> list[Path]:
        return sorted((self.folder / "data" / area / section).glob("*"))

    def requests(self) -> list[str]:
        return (self.folder / "access.log").read_text().splitlines()


@contextlib.contextmanager
def nginx(folder: Path):
    with nginx_cache(folder, LOCATIONS) as port:
        (folder / "users").write_text(f"{USER}:{{PLAIN}}{PASSWORD}\n")
        yield Nginx(folder, port)


@contextlib.contextmanager
def nginx_with_tls(folder: Path):
    """Yields the URL and a file with its self-signed certificate."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=cache")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1), serialization.Encoding.PEM
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    folder.mkdir()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "tls.pem").write_bytes(certificate.public_bytes(pem) + private)
    port = free_port()
    with nginx_cache(folder, f"listen 127.0.0.1:{port} ssl; ssl_certificate tls.pem; ssl_certificate_key tls.pem;"):
        yield f"https://127.0.0.1:{port}", folder / "tls.pem"


def respond(handler, status, body=b"", **headers):
    handler.send_response(status)
    for name, value in {"Content-Length": len(body), **headers}.items():
        if value is not None:
            handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


@contextlib.contextmanager
def scripted(answer, reads_body=True):
    """`answer(handler)` writes each response. Yields the URL and the (path, Authorization) of each request."""
    seen, closing = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.closing = closing
            self.body = self.rfile.read(int(self.headers["Content-Length"] or 0) * reads_body)
            with contextlib.suppress(OSError):
                answer(self)

        do_PUT = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            closing.set()
            server.shutdown()
