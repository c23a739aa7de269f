"""What may leave: the certificate, the generator and the recipient's README."""
