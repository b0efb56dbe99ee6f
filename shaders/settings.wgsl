# for name, value in settings
# if value is string
alias {{ name }} = {{ value }};
# else
const {{ name }} = {{ value | lower }}{{ "" if value is boolean else "u" }};
# endif
# endfor
