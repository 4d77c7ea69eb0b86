"""The double's plan format: TensorRT's magic, a line of JSON, and the ONNX model."""

import json

import onnx


def pack(record, model):
    return b"ftrt" + json.dumps(record).encode() + b"\n" + model.SerializeToString()


def unpack(plan):
    record, _, model = bytes(plan)[4:].partition(b"\n")
    return json.loads(record), onnx.ModelProto.FromString(model)
