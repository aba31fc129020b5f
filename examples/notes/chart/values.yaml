# `tcx grant -f --values` replaces this file.
tcx:
  api: {grant: "", images: {api: ""}}
  db: {grant: "", images: {db: ""}}
