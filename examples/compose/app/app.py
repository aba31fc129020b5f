"""Serves a page that counts its visits in the database."""

import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import pymysql


def count_visit():
    password = os.environ["DB_PASSWORD"]
    database = pymysql.connect(
        host="db", user="shop", password=password, database="shop"
    )
    with database, database.cursor() as cursor:
        cursor.execute("INSERT INTO visits () VALUES ()")
        cursor.execute("SELECT COUNT(*) FROM visits")
        database.commit()
        return cursor.fetchone()[0]


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        page = f"Visit {count_visit()}\n"
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(page.encode())


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
HTTPServer(("", 8000), Page).serve_forever()
