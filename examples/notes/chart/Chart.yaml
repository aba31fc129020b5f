apiVersion: v2
name: notes
description: A Python API and its PostgreSQL, each in a confidential VM
version: 1.0.0
