"""Keeps notes in PostgreSQL, and finds the nearest to a question. It knows nothing of TLS or of tcx."""

import json
import os
import signal
import sys
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

import psycopg2
from model import similarity, vector_of

RELEASE = 1
MODEL = "/model/vectors"


def query(sql: str, *values: object) -> list[tuple[Any, ...]]:
    connection = psycopg2.connect(
        host=os.environ["DB_SERVICE_HOST"], user="postgres", sslmode="disable"
    )
    with closing(connection), connection, connection.cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor) if cursor.description else []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        question = " ".join(parse_qs(url.query).get("q", []))
        if url.path == "/ready":
            query("CREATE TABLE IF NOT EXISTS notes (note text, vector float8[])")
            self.answer()
        elif url.path == "/search" and question.split():
            asked = vector_of(question, MODEL)
            scores = [
                (similarity(asked, vector), note)
                for note, vector in query("SELECT * FROM notes")
            ]
            best, note = max(scores, default=(0, None))
            self.answer(note=note, similarity=best)
        else:
            self.send_error(404, "GET /search?q=WORDS, or POST a note")

    def do_POST(self) -> None:
        note = (
            self.rfile.read(int(self.headers.get("Content-Length", 0))).decode().strip()
        )
        if note:
            query("INSERT INTO notes VALUES (%s, %s)", note, vector_of(note, MODEL))
            self.answer(stored=True)
        else:
            self.send_error(400, "the note is empty")

    def answer(self, **fields: object) -> None:
        body = json.dumps({**fields, "release": RELEASE}).encode() + b"\n"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
# Closing it waits for the requests that are under way.
ThreadingHTTPServer.daemon_threads = False
with ThreadingHTTPServer(("127.0.0.1", 8000), Handler) as server:
    server.serve_forever()
