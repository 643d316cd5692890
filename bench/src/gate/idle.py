"""Opens COUNT connections to PORT as NAME, makes one request on each, says so, and holds them."""

import signal
import socket
import ssl
import sys

name, port, protocol, count = sys.argv[1:]
host = f"{name}:9443".encode()
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
context.set_alpn_protocols([protocol])
request = b"GET / HTTP/1.1\r\nHost: " + host + b"\r\n\r\n"
if protocol == "h2":
    # The preface, empty settings, and GET https / with a literal authority.
    head = b"\x82\x87\x84\x01" + bytes([len(host)]) + host
    request = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0" + bytes([0, 0, len(head), 1, 5, 0, 0, 0, 1]) + head

held = []
for _ in range(int(count)):
    connection = context.wrap_socket(socket.create_connection(("127.0.0.1", int(port)), 30), server_hostname=name)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(request)
    reply = b""
    while reply.count(b"x") < 1024:
        piece = connection.recv(65536)
        assert piece, reply
        reply += piece
    held.append(connection)
print("open", flush=True)
signal.pause()
