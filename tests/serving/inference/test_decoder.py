"""A decoder's logits through the Open Inference Protocol."""

import numpy as np

from tests.decoders import source_logits
from tests.infer_requests import body_of, output_of
from tests.servers import serve


def test_logits_equal_the_source_and_refusals_leave_no_block_in_use(compiled_decoder):
    model, folder = compiled_decoder

    def ask(**inputs):
        return client.post("/v2/models/tiny/infer", body_of({k: np.array(v) for k, v in inputs.items()}))

    with serve(folder, {"limits": {"tokens": 300}}) as client:
        logits = output_of(ask(input_ids=[[5, 9, 200], [0, 7, 44]], attention_mask=[[1, 1, 1], [0, 1, 1]]))
        np.testing.assert_allclose(logits[0], source_logits(model, [5, 9, 200]), atol=3e-4)
        np.testing.assert_allclose(logits[1, 1:], source_logits(model, [7, 44]), atol=3e-4)
        for status, reply in (
            (400, ask(input_ids=[[10**6]])),
            (400, ask(input_ids=[[1, 2]], attention_mask=[[1]])),
            (400, ask(attention_mask=[[1]])),
            (400, ask(input_ids=[[1] * 200])),
            (413, ask(input_ids=[[1] * 101] * 3)),
        ):
            assert reply.status == status, reply.body
        for odd in (np.zeros((1, 0), int), np.zeros((0, 2), int), np.ones((1, 2), int)):
            assert ask(input_ids=odd, attention_mask=odd * 0).status in (200, 400)
        assert [client.metric(f"tensorsmith_kv_blocks{end}") for end in ("", "_in_use")] == [20, 0]
