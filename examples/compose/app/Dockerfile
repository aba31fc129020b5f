FROM debian-pymysql
COPY app.py /
USER 65534:65534
CMD ["/usr/bin/python3", "/app.py"]
