"""Usage: grpcio.py grpc PORT LOG. Logs the id of each call that it runs, and drains on SIGTERM."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

_, port, log = sys.argv[1:]
file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def get(request, _context):
    # The message is one short string: a tag, a length and the text.
    os.write(file, request[2:] + b"\n")
    time.sleep(0.002)
    return request


options = {"grpc.max_concurrent_streams": 4, "grpc.max_connection_age_ms": 700, "grpc.http2.max_ping_strikes": 1}
server = grpc.server(ThreadPoolExecutor(8), options=options.items())
methods = {"Get": grpc.unary_unary_rpc_method_handler(get)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", methods)])
server.add_insecure_port(f"127.0.0.1:{port}")
server.start()
signal.signal(signal.SIGTERM, lambda *_: server.stop(5))
print("ready", flush=True)
server.wait_for_termination()
