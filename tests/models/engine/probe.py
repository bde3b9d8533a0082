"""A `worker-extension-cls`, as a user would write one. It counts what a rank really computes."""

import time


class Probe:
    def take_counts(self):
        """Tokens through the language model, and calls of the vision encoder, since the last time."""
        if not hasattr(self, "probe_counts"):
            self.probe_counts = counts = {"tokens": 0, "encodings": 0}

            def count_tokens(module, args, kwargs):
                counts["tokens"] += kwargs["positions"].shape[-1]

            def count_encoding(module, args):
                counts["encodings"] += 1

            self.get_model().register_forward_pre_hook(count_tokens, with_kwargs=True)
            for name, module in self.get_model().named_modules():
                if name.endswith("vision_model"):
                    module.register_forward_pre_hook(count_encoding)
        taken = dict(self.probe_counts)
        self.probe_counts.update(tokens=0, encodings=0)
        return taken

    def divide(self, a, b=1):
        return a / (b + self.rank)

    def delay_transfers(self, rank, seconds):
        """So that this rank finishes each some steps after the others."""
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        if self.rank == rank:
            connector = get_kv_transfer_group()
            run = connector._run
            connector._run = lambda *arguments: (time.sleep(seconds), run(*arguments))
