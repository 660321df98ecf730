"""No pickle holds a token or a private key, and copies still work."""

import copy
import pickle

import pytest

from laichat_client import Client, FileToken, StaticToken
from laichat_client._transport import settings
from laichat_client._transport.auth import Authenticator, Bearer
from laichat_client._transport.tls import Tls

TOKEN = "s3cret-token"
HOLDERS = {
    "StaticToken": lambda: StaticToken(TOKEN),
    "Authenticator": lambda: Authenticator(TOKEN),
    "Bearer": lambda: Bearer(TOKEN),
    "metadata": lambda: Bearer(TOKEN).metadata,
    "Endpoint": lambda: settings.make_endpoint("localhost:1", TOKEN, True, (None, None, None), ()),
    "Tls": lambda: Tls(None, None, None),
}


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_what_holds_a_secret_refuses_to_be_pickled_and_names_the_cure(make):
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises(TypeError, match=r"holds a secret.*from_env") as caught:
            pickle.dumps(make(), protocol)
        assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_static_token_works_and_stays_hidden(service, duplicate):
    token = duplicate(StaticToken(service.token("bot")))
    assert service.token("bot") not in repr(token)
    with Client(service.address, token, insecure=True) as client:
        assert client.get_topic("ops").slug == "ops"


def test_the_pickle_of_a_file_token_holds_the_path_and_not_the_token(tmp_path):
    path = tmp_path / "token"
    path.write_text(TOKEN)
    token = FileToken(path)
    assert token() == TOKEN
    pickled = pickle.dumps(token)
    assert TOKEN.encode() not in pickled
    assert pickle.loads(pickled)() == TOKEN
