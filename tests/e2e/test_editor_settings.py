"""The addresses in docs/editors.md answer what each plugin sends there."""

import json
import re

import pytest
from manual import ADDRESS, documented_settings
from wire import call, text

SETTINGS = documented_settings()
COMPLETION = {"prompt": "def", "max_tokens": 2}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "temperature": 0}
INFILL = {"input_prefix": "def", "n_predict": 2}
SEGMENTS = {"segments": {"prefix": "def", "suffix": ""}}
# For each plugin: the setting with an address, what the plugin adds to that, and what it sends.
REQUESTS = {
    "GitHub Copilot": [("overrideProxyUrl", "/v1/engines/wingbeat/completions", COMPLETION)],
    "GitHub Copilot in other editors": [("PROXY_URL", "/v1/engines/any/completions", COMPLETION)],
    "Continue": [("apiBase", "/completions", COMPLETION), ("apiBase", "/chat/completions", CHAT)],
    "llama.vim": [("endpoint_fim", "", INFILL), ("endpoint_inst", "", CHAT)],
    "llama.vscode": [("endpoint", "/infill", INFILL)],
    "minuet for Neovim": [("end_point", "", COMPLETION)],
    "minuet for Emacs": [("end-point", "", COMPLETION)],
    "Tabby's plugins": [("endpoint", "/v1/completions", SEGMENTS)],
    "Tabby": [("api_endpoint", "/completions", COMPLETION)],
    "twinny": [("API path", "", COMPLETION)],
    "vscode-fauxpilot": [("server", "/codegen/completions", COMPLETION)],
    "Zed": [("api_url", "", COMPLETION)],
    "curl": [("curl", "", COMPLETION)],
    "Zed, next edit": [("api_url", "", COMPLETION)],
    "cursortab.nvim": [("url", "/v1/completions", COMPLETION)],
    "Continue, next edit": [
        ("apiBase", "/completions", COMPLETION),
        ("apiBase", "/chat/completions", CHAT),
    ],
}


# test_lsp_servers.py runs the language server, with the settings for Neovim.
WITH_LANGUAGE_SERVER = ("VS Code", "Neovim", "Helix", "copilot.lua", "copilot.vim", "copilot.el")


@pytest.mark.parametrize("plugin", [name for name in SETTINGS if name not in WITH_LANGUAGE_SERVER])
def test_a_documented_address_answers_its_plugin(tiny, plugin):
    if SETTINGS[plugin].startswith("{"):
        json.loads(SETTINGS[plugin])
    for setting, added, body in REQUESTS[plugin]:
        path = re.search(rf"{setting}[\"':= ]+(?:{ADDRESS})?([\w/]*)", SETTINGS[plugin])[1]
        reply = call(tiny, path + added, body).json()
        if body is INFILL:
            assert "content" in reply
        else:
            assert ("message" if body is CHAT else "text") in reply["choices"][0]


def test_minuet_is_told_to_ask_and_given_a_key_to_accept_with():
    assert re.search(r"auto_trigger_ft.*\n.*accept =", SETTINGS["minuet for Neovim"])
    assert re.search(r"accept-suggestion.*\n.*auto-suggestion-mode", SETTINGS["minuet for Emacs"])


def test_a_chat_under_an_engines_address_is_a_chat(tiny):
    expected = call(tiny, "/v1/chat/completions", CHAT).json()["choices"]
    for engine in ("wingbeat", "owner/model", "chat"):
        reply = call(tiny, f"/v1/engines/{engine}/chat/completions", CHAT).json()
        assert (reply["object"], reply["choices"]) == ("chat.completion", expected)


def test_an_engine_may_be_named_chat(tiny):
    named_chat, other = (f"/v1/engines/{name}/completions" for name in ("chat", "other"))
    assert text(tiny, "def", named_chat) == text(tiny, "def", other)
