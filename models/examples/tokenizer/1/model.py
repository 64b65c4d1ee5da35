from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tokenizer.json")))
        self.tokenizer.enable_truncation(256)
        # Only tensors of one shape share a batch, so few lengths make for fuller batches in the next step.
        self.tokenizer.enable_padding(pad_to_multiple_of=16)

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        encoded = self.tokenizer.encode_batch([text.decode() for text in texts.flat])
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor(name, np.array([getattr(each, field) for each in encoded], np.int64))
                for name, field in FIELDS.items()
            ]
        )
