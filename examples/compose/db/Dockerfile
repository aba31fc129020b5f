FROM debian-mariadb
RUN install -d -o 999 -g 999 /var/lib/mysql /run/mysqld
# Its help is thousands of inserts, each of which would be several round trips to the host's volume.
RUN : >/usr/share/mariadb/fill_help_tables.sql
COPY start /
USER 999:999
CMD ["/start"]
