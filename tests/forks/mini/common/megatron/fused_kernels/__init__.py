def load(args):
    raise SystemExit("this would have called nvcc")
