FROM debian:13
RUN apt-get update && apt-get install -y postgresql-17
ENV PATH=/usr/lib/postgresql/17/bin:/usr/bin PGDATA=/data/cluster
RUN install -d -o postgres -g postgres /initial /run/postgresql
USER postgres
RUN initdb --data-checksums /initial
COPY start /
CMD ["/start"]
STOPSIGNAL SIGINT
