FROM debian:13
RUN apt-get update && apt-get install -y postgresql-17
ENV PATH=/usr/lib/postgresql/17/bin:/usr/bin PGDATA=/data/cluster
RUN install -d -o postgres -g postgres /initial /run/postgresql
USER postgres
# Callers at a wrapped port come from this address, and have shown their certificates.
RUN initdb --data-checksums /initial && echo 'host all all 127.0.0.6/32 trust' >>/initial/pg_hba.conf
COPY start /
CMD ["/start"]
STOPSIGNAL SIGINT
