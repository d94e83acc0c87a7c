"""Package indexes on loopback. The same server is the proxy for HTTPS, so no request goes any further."""

import base64
import contextlib
import http.server
import io
import platform
import ssl
import subprocess
import threading
import zipfile
from pathlib import Path

PUBLIC_HOSTS = ("pypi.org", "download.pytorch.org")


def metadata(name, version, *fields):
    return "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, ""])


def wheel(name, version, *fields, tag="any", files=None):
    """Return a file's name and content. Its one module has `VERSION`, unless `files` are given."""
    stem = f"{name.replace('-', '_')}-{version}"
    contents = dict(files or {f"{name.replace('-', '_')}.py": f"VERSION = {version!r}"})
    contents[f"{stem}.dist-info/METADATA"] = metadata(name, version, *fields)
    contents[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-{tag}\n"
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{path},,\n" for path in [*contents, record])
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, data in contents.items():
            archive.writestr(path, data)
    return f"{stem}-py3-none-{tag}.whl", packed.getvalue()


def wheel_of_uv(program):
    files = {"uv-1.0.data/scripts/uv": Path(program).read_bytes()}
    return wheel("uv", "1.0", tag=f"manylinux_2_17_{platform.machine()}", files=files)


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_CONNECT(self):
        if self.path.partition(":")[0] not in self.server.reachable:
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.request, True) as inner:
            _Handler(inner, self.client_address, self.server)

    def do_GET(self):
        host, server = self.headers["Host"], self.server
        address = f"{host if host in PUBLIC_HOSTS else ''}{self.path}".replace("%2B", "+")
        server.asked.append(address)
        index, name, file = address.rsplit("/", 2)
        files = server.packages.get((index, name), {})
        login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
        if login != server.logins.get(index, login):
            self.send_error(401)
        elif not files or (file and file not in files):
            self.send_error(404)
        else:
            data = files[file] if file else "".join(f'<a href="{e}">{e}</a>' for e in files).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/zip" if file else "text/html")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

    do_HEAD = do_GET


class Indexes(http.server.ThreadingHTTPServer):
    """An index is named by its path, as in "/lab", or stands in for a public one, as in "pypi.org/simple"."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.packages, self.logins, self.asked, self.reachable = {}, {}, [], set(PUBLIC_HOSTS)
        self.certificate, key = folder / "certificate.pem", folder / "key.pem"
        names = ",".join(f"DNS:{host}" for host in PUBLIC_HOSTS)
        words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=index"
        words += f" -addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
        argv = [*words.split(), "-keyout", key, "-out", self.certificate]
        subprocess.run(argv, check=True, capture_output=True)
        self.certificate.chmod(0o644)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(self.certificate, key)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def url(self, index="", login=""):
        return f"http://{login and login + '@'}127.0.0.1:{self.server_port}{index}"

    def add(self, index, *wheels):
        for file, data in wheels:
            self.packages.setdefault((index, file.partition("-")[0].replace("_", "-")), {})[file] = data

    @property
    def settings(self):
        """Lines for a profile."""
        given = f"HTTPS_PROXY={self.url()} NO_PROXY=127.0.0.1 SSL_CERT_FILE={self.certificate}"
        return f"export {given} UV_PYTHON_DOWNLOADS=never UV_HTTP_RETRIES=0\n"
