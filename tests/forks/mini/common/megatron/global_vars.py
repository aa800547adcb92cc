_GLOBAL_ARGS = None


def get_args():
    return _GLOBAL_ARGS


def set_global_variables(args):
    global _GLOBAL_ARGS
    _GLOBAL_ARGS = args
    _build_tokenizer(args)


def _build_tokenizer(args):
    args.padded_vocab_size = 128
