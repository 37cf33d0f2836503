"""Who gets in. No test here listens on any address but loopback."""

import pytest

from semel import UsageError
from semel.dashboard import api
from semel.dashboard.access import Access

TOKEN = "correct-horse"


async def status_of(dashboard, path="/api/overview", method="GET", **options):
    async with dashboard.client.request(method, path, **options) as response:
        return response.status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.com", "127.0.0.1.example"])
def test_any_address_but_loopback_needs_a_token(host):
    with pytest.raises(UsageError, match="SEMEL_UI_TOKEN"):
        Access(host)
    assert not Access(host, TOKEN).admits("")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_loopback_needs_no_token_unless_it_gets_another_name(host):
    assert Access(host).admits("")
    with pytest.raises(UsageError, match="needs a token"):
        Access(host, names=["semel.example"])


@pytest.mark.parametrize("token", ["two words", "pässword"])
def test_token_that_a_header_cannot_carry_is_refused(token):
    with pytest.raises(UsageError, match="printable ASCII"):
        Access("127.0.0.1", token)


async def test_every_request_for_data_needs_the_token(shop, serve):
    dashboard = await serve(shop.trial, token=f"{TOKEN}\n")
    for name in api.QUESTIONS:
        await dashboard.get(name, 401)
    for name in api.CHANGES:
        await dashboard.post(name, 401)
    for wrong in (TOKEN, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}s", "Bearer é"):
        assert await status_of(dashboard, headers={"Authorization": wrong}) == 401
    assert await status_of(dashboard, headers={"Authorization": f"Bearer {TOKEN}"}) == 200
    assert await status_of(dashboard, "/") == 200


async def test_only_known_hosts_are_served(shop, serve):
    plain = await serve(shop.trial)
    named = await serve(shop.trial, token=TOKEN, names=["Semel.example"])
    for host, statuses in {
        "localhost:9000": [200, 200],
        "[::1]:9000": [200, 200],
        "semel.example": [403, 200],
        "192.0.2.1:80": [403, 200],
        "other.example": [403, 403],
        "localhost.other.example": [403, 403],
    }.items():
        found = [await status_of(one, "/", headers={"Host": host}) for one in (plain, named)]
        assert found == statuses, host


async def test_only_json_posted_from_the_page_itself_changes_anything(shop, serve):
    await shop.stock(1)
    dashboard = await serve(shop.trial)

    def discard(method="POST", **options):
        return status_of(dashboard, "/api/discard", method, **options)

    for origin in ("http://other.example", "http://127.0.0.1:1", "null", ""):
        assert await discard(json={"all": True}, headers={"Origin": origin}) == 403
    assert await discard(data='{"all": true}') == 415
    assert await discard(data={"all": "true"}) == 415
    assert await discard("GET", params={"all": "true"}) == 405
    assert await shop.dead() == ["m0"]
    assert await discard(json={"all": True}, headers={"Origin": dashboard.url}) == 200
    assert await shop.dead() == []


async def test_every_answer_carries_the_policy(shop, serve):
    dashboard = await serve(shop.trial)
    for path, status in {"/": 200, "/main.js": 200, "/api/steps": 200, "/server.py": 404}.items():
        async with dashboard.client.get(path) as response:
            policy = response.headers["Content-Security-Policy"]
            assert response.status == status
        assert "default-src 'none'" in policy and "unsafe" not in policy
