# `tcx grant -f --values` replaces this file, and refuses to if it has other values.
tcx:
  api: {domain: "", grant: "", images: {api: ""}}
  db: {domain: "", grant: "", images: {db: ""}}
