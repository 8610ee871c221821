import pytest

from fake_vllm import FakeVllm


@pytest.fixture
def serve(monkeypatch):
    """Starts a fake server. The engine looks at it often, so that a test need not wait."""
    monkeypatch.setattr("grpo.inference.vllm.client.HEARTBEAT_SECONDS", 0.1)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    servers = []

    def start(root="tiny", **options):
        servers.append(FakeVllm(root, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
