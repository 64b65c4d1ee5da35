"""`python -m inferq_gateway`, for supervisors. People use `inferq gateway`."""

import argparse
import logging
import sys

from inferq.errors import InferqError
from inferq.settings import Settings
from inferq_gateway.server import serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m inferq_gateway")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--grpc-port", type=int, default=8001)
    parser.add_argument("--no-token", action="store_true")
    logging.basicConfig(format="%(asctime)s %(levelname)s gateway: %(message)s")
    try:
        serve(Settings.load(), **vars(parser.parse_args()))
    except InferqError as error:
        sys.exit(f"inferq: {error}")


if __name__ == "__main__":
    main()
