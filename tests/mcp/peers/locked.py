"""Servers on the official SDK that are behind OAuth, and an authorization server that says yes.

Its arguments are the latter's port, and then for each server its port and the audience that it
demands of a token.
"""

import asyncio
import secrets
import sys
import time

import uvicorn
from mcp.server.auth import provider
from mcp.server.auth.routes import create_auth_routes
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from pydantic import AnyHttpUrl
from starlette.applications import Starlette


class Issuer:
    def __init__(self):
        self.clients, self.codes, self.tokens = {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        self.codes[code] = provider.AuthorizationCode(
            **{**params.model_dump(), "scopes": []},
            code=code,
            client_id=client.client_id,
            expires_at=time.time() + 300,
        )
        back = str(params.redirect_uri)
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        token, resource = secrets.token_hex(), authorization_code.resource
        self.tokens[token] = provider.AccessToken(
            token=token, client_id=client.client_id, scopes=[], resource=resource
        )
        return OAuthToken(access_token=token)

    async def verify_token(self, token):
        return self.tokens.get(token)


def locked(issuer, issuer_url, audience):
    auth = AuthSettings(
        issuer_url=issuer_url, resource_server_url=audience, validate_token_resource=True
    )
    server = MCPServer("locked", log_level="CRITICAL", auth=auth, token_verifier=issuer)

    @server.tool()
    def enter() -> str:
        return "welcome"

    return server.streamable_http_app()


async def serve(issuer_port, *servers):
    issuer, url = Issuer(), AnyHttpUrl(f"http://127.0.0.1:{issuer_port}/")
    registration = ClientRegistrationOptions(enabled=True)
    routes = create_auth_routes(issuer, url, client_registration_options=registration)
    apps = {issuer_port: Starlette(routes=routes)}
    for port, audience in zip(servers[::2], servers[1::2], strict=True):
        apps[port] = locked(issuer, url, audience)
    configs = [
        uvicorn.Config(app, port=int(port), log_level="critical") for port, app in apps.items()
    ]
    await asyncio.gather(*(uvicorn.Server(config).serve() for config in configs))


asyncio.run(serve(*sys.argv[1:]))
