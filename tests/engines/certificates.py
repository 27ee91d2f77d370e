"""An authority of our own, and TLS contexts for both ends."""

import ssl

import trustme


class Certificates:
    def __init__(self, folder):
        self._authority = trustme.CA()
        self.authority = str(folder / "authority.pem")
        self._authority.cert_pem.write_to_path(self.authority)
        # A key with its certificate. It serves for clients as well.
        self.identity = str(folder / "identity.pem")
        leaf = self._authority.issue_cert("127.0.0.1", "localhost", "good.test")
        leaf.private_key_and_cert_chain_pem.write_to_path(self.identity)

    def server(self, *protocols, mutual=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.identity)
        if protocols:
            context.set_alpn_protocols(protocols)
        if mutual:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(self.authority)
        return context

    def client(self):
        return ssl.create_default_context(cafile=self.authority)
