def conversion_helper(value, conversion):
    return conversion(value)


def float16_to_fp32(value):
    return conversion_helper(value, lambda x: x.float())
