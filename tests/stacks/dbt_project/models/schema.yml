version: 2
models:
  - name: tiered
    columns:
      - name: id
        data_tests: [unique, not_null]
