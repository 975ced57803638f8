"""The tiny model that installed.sh asks. As a program, it writes it to the path that is given."""

import sys

from tests.support.tiny import TinyModel

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_model(path):
    return TinyModel(metadata={"tokenizer.chat_template": TEMPLATE}).write(path)


if __name__ == "__main__":
    write_model(sys.argv[1])
