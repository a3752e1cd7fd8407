"""A real SuperLink and SuperNodes on loopback, with TLS and node authentication."""

import datetime
import ipaddress
import socket
import subprocess
import time
from pathlib import Path

import psutil
import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from examples.launch import Flower, RunFailedError, free_port, kill


class Deployment(Flower):
    connection = "deployment"

    def start_superlink(self) -> None:
        self._nodes: dict[str, subprocess.Popen] = {}
        self._certificate, key = self.home / "superlink.pem", self.home / "superlink.key"
        write_certificate(self._certificate, key)
        self._address = f"127.0.0.1:{self.port}"
        self.connect({"address": self._address, "root-certificates": str(self._certificate)})
        tls = {"ssl-ca-certfile": self._certificate, "ssl-certfile": self._certificate}
        flags = {**tls, "ssl-keyfile": key, "port": self.port}
        link = self._daemon("superlink", ["flower-superlink", "--enable-supernode-auth"], flags)
        deadline = time.monotonic() + 120
        while link.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.2)
        log = (self.home / "superlink.log").read_text()
        raise RunFailedError(f"The SuperLink did not start:\n{log}")

    def start_supernode(self, name: str, node_config: dict, port: int | None = None) -> None:
        """Start a node, or start it again with the key that it had. `port` is a proxy's."""
        key = self.home / f"{name}.key"
        if not key.exists():
            write_node_key(key, key.with_suffix(".pub"))
            self.flwr("supernode", "register", key.with_suffix(".pub"))
        config = self.home / f"{name}.toml"
        config.write_text(tomli_w.dumps(node_config), encoding="utf-8")
        flags = {
            "superlink": f"127.0.0.1:{port or self.port}",
            "root-certificates": self._certificate,
            "auth-supernode-private-key": key,
            "node-config": config,
            "port": free_port(),
        }
        self._nodes[name] = self._daemon(name, ["flower-supernode"], flags)

    def stop_supernode(self, name: str) -> None:
        """As an operator would: the node tells the SuperLink that it is going."""
        self._nodes[name].terminate()
        self._nodes[name].wait(60)

    def kill_supernode(self, name: str) -> None:
        node = psutil.Process(self._nodes[name].pid)
        kill([node, *node.children(recursive=True)])

    def _daemon(self, name: str, command: list[str], flags: dict) -> subprocess.Popen:
        command += [f"--{flag}={value}" for flag, value in {**flags, "host": "127.0.0.1"}.items()]
        with (self.home / f"{name}.log").open("ab") as log:
            return self.spawn(command, stdout=log, stderr=log)


def write_node_key(private: Path, public: Path) -> None:
    key = ec.generate_private_key(ec.SECP384R1())
    private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    public.write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))


def write_certificate(certificate: Path, private: Path) -> None:
    """Self-signed, for 127.0.0.1, and good for a week."""
    key, now = ec.generate_private_key(ec.SECP384R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "SuperLink")])
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + datetime.timedelta(days=7))
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA384())
    )
    certificate.write_bytes(signed.public_bytes(Encoding.PEM))
    private.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
