"""Attributes hold only text and integers. These let a BUILD file write values as an SConscript does."""

def is_sequence(value):
    return type(value) in ["list", "tuple"]

def text(value):
    return value if type(value) == "select" else str(value)

def sizes(value, separator = "x"):
    return separator.join([str(size) for size in value]) if is_sequence(value) else text(value)

def several_sizes(values):
    return ",".join([sizes(value) for value in values]) if is_sequence(values) else text(values)

def each_value(convert):
    return lambda values: {name: convert(value) for name, value in values.items()} if type(values) == "dict" else values

def each_item(convert):
    return lambda items: items if type(items) == "select" else [convert(item) for item in (items if is_sequence(items) else [items])]

def spelled(given, converters):
    """The keyword arguments of a macro, as its rule takes them."""
    return {
        name: converters[name](value) if name in converters and value != None else value
        for name, value in given.items()
    }

def artifact_label(name, extension, attributes):
    """Gives the artifact alone a label, its file's name. Its runfiles are the whole target's."""
    out = attributes.get("out")
    label = out if out and type(out) == "string" else name.removesuffix(extension) + extension
    common = ["compatible_with", "tags", "target_compatible_with", "testonly", "visibility"]
    if label != name:
        shared = {key: attributes[key] for key in common if key in attributes}
        native.filegroup(name = label, srcs = [":" + name], data = [":" + name], output_group = "artifact", **shared)
