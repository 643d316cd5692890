"""Real WebSocket and gRPC servers for a guest, or with `ADDRESS SANDBOX KEY`, their clients for the host."""

import concurrent.futures
import sys

import grpc
import websockets.sync.client
import websockets.sync.server


def say(message, context):
    context.set_trailing_metadata([("x-seen", dict(context.invocation_metadata())["authorization"])])
    return message


def echo(socket):
    for message in socket:
        socket.send(message)


def serve():
    handler = grpc.method_handlers_generic_handler("test.Echo", {"Say": grpc.unary_unary_rpc_method_handler(say)})
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), handlers=[handler])
    server.add_insecure_port("[::1]:5001")
    server.start()
    with websockets.sync.server.serve(echo, "127.0.0.1", 5002) as sockets:
        print("listening", flush=True)
        sockets.serve_forever()


def call(address, sandbox, key):
    def to(port):
        return [("coppice-sandbox", sandbox), ("coppice-port", port), ("coppice-key", key), ("authorization", "own")]

    reply, ended = grpc.insecure_channel(address).unary_unary("/test.Echo/Say").with_call(b"said", metadata=to("5001"))
    print(reply.decode(), dict(ended.trailing_metadata())["x-seen"])
    with websockets.sync.client.connect(f"ws://{address}/", additional_headers=to("5002"), open_timeout=None) as socket:
        for message in ["short", bytes(range(256)) * 1000]:
            socket.send(message)
            assert socket.recv() == message
    print("echoed")


if sys.argv[1:]:
    call(*sys.argv[1:])
else:
    serve()
