"""Uses the console as a browser without scripts would."""

import re
import ssl
import urllib.request
from http.cookiejar import CookieJar
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlencode


class Visitor:
    def __init__(self, url, authority=None):
        self.url = url
        self.token = ""
        self.cookies = CookieJar()
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPCookieProcessor(self.cookies),
            urllib.request.HTTPSHandler(
                context=authority and ssl.create_default_context(cafile=authority)
            ),
        )

    def get(self, path, headers=None, body=None):
        """The `status`, `text`, `headers` and `url` at the end of any redirects."""
        try:
            reply = self._opener.open(urllib.request.Request(self.url + path, body, headers or {}))
        except HTTPError as error:
            reply = error
        with reply:
            text = reply.read().decode()
        if token := re.search(r'name="token" value="(.*?)"', text):
            self.token = token[1]
        return SimpleNamespace(status=reply.status, text=text, headers=reply.headers, url=reply.url)

    def post(self, path, headers=None, **fields):
        return self.get(path, headers, urlencode({"token": self.token, **fields}).encode())

    def sign_in(self, user, password, database, **more):
        return self.post("/sign-in", user=user, password=password, database=database, **more)
