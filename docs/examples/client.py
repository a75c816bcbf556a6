"""Streams an answer from Tandem's gRPC API.

pip install grpcio-tools
python docs/examples/client.py 127.0.0.1:50051 "Name three rivers."
"""

import sys
from pathlib import Path

import grpc

# Compiles the definition as the program starts, so that no generated files are needed.
sys.path.append(str(Path(__file__).parents[2] / "proto"))
messages, services = grpc.protos_and_services("tandem/v1/tandem.proto")


def main(address: str, question: str) -> None:
    request = messages.GenerateRequest(
        chat={"messages": [{"role": "user", "content": question}]},
        sampling={"temperature": 0.7},
        seed=7,
        max_tokens=64,
    )
    with grpc.insecure_channel(address) as channel:
        events = services.InferenceStub(channel).GenerateStream(request, timeout=120)
        try:
            for event in events:
                print(event.delta.text, end="", flush=True)
        except grpc.RpcError as error:
            may_retry = error.code() == grpc.StatusCode.UNAVAILABLE
            sys.exit(f"{'try again' if may_retry else 'failed'}: {error.details()}")
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
