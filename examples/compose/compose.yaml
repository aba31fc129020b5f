# nginx, an application and MariaDB, each in a VM of its own. See README.md.
name: shop

services:
  web:
    runtime: tcx
    image: nginx
    mem_limit: 128m
    ports: ["127.0.0.1:8080:80"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    networks: [front]
    depends_on: [app]

  app:
    runtime: tcx
    build: app
    mem_limit: 128m
    environment:
      DB_PASSWORD: ${DB_PASSWORD:?choose a password for the database}
    networks: [front, back]
    depends_on:
      db:
        condition: service_healthy

  db:
    runtime: tcx
    build: db
    mem_limit: 512m
    environment:
      DB_PASSWORD: ${DB_PASSWORD:?choose a password for the database}
    volumes: ["data:/var/lib/mysql"]
    networks: [back]
    healthcheck:
      # The client would take a third of the processor from the first start, so it waits for that.
      test: test -e /run/mysqld/init.sql && mariadb --host=127.0.0.1 --skip-ssl --user=shop --password="$$DB_PASSWORD" --execute="SELECT 1"
      interval: 5s
      start_period: 5m
    stop_grace_period: 1m

networks:
  front:
  back:
    internal: true

volumes:
  data:
