"""Token files and a certificate, of a test's own making."""

import ssl

import trustme

WRITE, READ = "write-6f1c0d7e52b94a38", "read-93ab5e07c4d1f826"


class Credentials:
    def __init__(self, folder, *names):
        self.write, self.read = folder / "write-token", folder / "read-token"
        self.ca, self.cert, self.key = folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
        self.write.write_text(f"{WRITE}\n")
        self.read.write_text(f"{READ}\n")
        self.issue(*names)

    def issue(self, *names):
        """From a new authority."""
        authority = trustme.CA()
        issued = authority.issue_cert(*(names or ["127.0.0.1"]))
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)

    def trusting(self):
        return ssl.create_default_context(cafile=self.ca)

    def settings(self, *names):
        files = {"write_token_file": self.write, "read_token_file": self.read}
        files |= {"tls_ca": self.ca, "tls_cert": self.cert, "tls_key": self.key}
        return {name: str(files[name]) for name in names or files}

    def flags(self, *names):
        return [f"--{name.replace('_', '-')}={path}" for name, path in self.settings(*names).items()]
