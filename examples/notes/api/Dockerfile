FROM debian:13
RUN apt-get update && apt-get install -y python3-psycopg2
COPY model.py /app/
COPY server.py /app/
USER 1000:1000
CMD ["python3", "/app/server.py"]
