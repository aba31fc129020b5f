FROM debian-mariadb
RUN install -d -o 999 -g 999 /var/lib/mysql /run/mysqld
COPY start /
USER 999:999
CMD ["/start"]
