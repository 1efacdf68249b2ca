# For models that know only a few words, like the demo's.
system: ""
transcript: "{{ observation }} {% for turn in turns %}{{ turn.text }} {{ turn.observation }} {% endfor %}"
pooled: "{{ failures | join(' ') }} {{ success }}"
reflection: "{{ transcript }} reflect"
lesson: "{{ lesson }}"
mistake: ""
resumed: "{{ observation }} {{ lesson }}"
example: "{{ transcript }}"
