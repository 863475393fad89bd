import json
from pathlib import Path

import pytest
from configs import resolve


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a config, as JSON unless it is text or bytes, and resolves it with these flags."""
    monkeypatch.chdir(tmp_path)

    def load(content, flags="", *, kind="--config", name=None):
        name = name or ("c.json" if isinstance(content, dict) else "c.yaml")
        content = json.dumps(content) if isinstance(content, dict) else content
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return resolve(kind, name, *flags.split())

    return load
