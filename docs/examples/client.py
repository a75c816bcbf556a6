"""Streams an answer from Tandem's gRPC API.

pip install grpcio-reflection
python client.py 127.0.0.1:50051 "Name three rivers."

It sends the key in TANDEM_API_KEY, if that is set.
"""

import os
import sys

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

Metadata = list[tuple[str, str]]


def read_messages(channel: grpc.Channel, metadata: Metadata) -> dict[str, type]:
    """Asks the router for the API's definition, so that no other file is needed."""
    query = reflection_pb2.ServerReflectionRequest(
        file_containing_symbol="tandem.v1.Inference"
    )
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    [reply] = stub.ServerReflectionInfo(iter([query]), metadata=metadata, timeout=10)
    files = reply.file_descriptor_response.file_descriptor_proto
    parse = descriptor_pb2.FileDescriptorProto.FromString
    return dict(message_factory.GetMessages([parse(file) for file in files]))


def stream(channel: grpc.Channel, metadata: Metadata, question: str) -> None:
    messages = read_messages(channel, metadata)
    request = messages["tandem.v1.GenerateRequest"](
        chat={"messages": [{"role": "user", "content": question}]},
        sampling={"temperature": 0.7},
        seed=7,
        max_tokens=64,
    )
    generate = channel.unary_stream("/tandem.v1.Inference/GenerateStream")
    for data in generate(request.SerializeToString(), metadata=metadata, timeout=120):
        event = messages["tandem.v1.GenerateEvent"]()
        event.ParseFromString(data)
        print(event.delta.text, end="", flush=True)
    print()


def main(address: str, question: str) -> None:
    key = os.environ.get("TANDEM_API_KEY")
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with grpc.insecure_channel(address) as channel:
        try:
            stream(channel, metadata, question)
        except grpc.RpcError as error:
            may_retry = error.code() == grpc.StatusCode.UNAVAILABLE
            sys.exit(f"{'try again' if may_retry else 'failed'}: {error.details()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
