"""The nginx set-up of docs/service.md, as it stands there, but for its ports."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest

from tests.serve.server import TEXT, events, free_endpoint
from tests.support.places import SOURCE
from tests.support.programs import TIMEOUT_S, wait_until

# What a system's own nginx.conf provides, kept inside the test's folder.
MAIN = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include ntx.conf;
}
"""


@contextlib.contextmanager
def nginx(folder, servers):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no nginx")
    proxy = free_endpoint()
    [config] = re.findall(r"```nginx\n(.*?)```", (SOURCE / "docs/service.md").read_text(), re.S)
    ports = dict(zip(("8080", "8081", "8082"), (proxy, *servers), strict=True))
    config = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(ports[port[0]].port), config)
    (folder / "ntx.conf").write_text(config)
    (folder / "nginx.conf").write_text(MAIN)
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            assert wait_until((folder / "nginx.pid").exists, TIMEOUT_S)
            yield proxy
        finally:
            process.terminate()


def test_two_servers_behind_nginx(ticking, tmp_path):
    endless = {"prompt": "a", "stream": True}
    with ticking() as one, ticking() as two, nginx(tmp_path, (one, two)) as proxy:
        with proxy.send(TEXT, endless) as first, proxy.send(TEXT, endless) as second:
            for connection in (first, second):
                assert next(events(connection.getresponse()))["choices"][0]["text"] == " tick"
            assert [server.metrics()["choices_running"] for server in (one, two)] == [1, 1]
        for server in (one, two):
            server.await_metrics(choices_running=0)

        proxy.get("/v1/models", {"Host": "example.org"}).assert_error(403)
        from_page = {"Origin": f"http://127.0.0.1:{proxy.port}"}
        assert proxy.post(TEXT, {"prompt": "a", "max_tokens": 1}, from_page).status == 200
        assert proxy.text(max_tokens=1, user="x" * (2 << 20)) == " tick"
        one.process.terminate()
        assert one.wait() == 0
        for _ in range(4):
            assert proxy.text(max_tokens=2) == " tick tock"
