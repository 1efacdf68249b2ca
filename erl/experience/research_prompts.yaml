# For questions that are answered by searching, such as HotpotQA's.
system: >-
  You review how a question was researched, and write guidance for the next attempt at it.

reflection: |-
  This attempt did not give the expected answer.

  ## Task
  {{ task }}

  ## The searches and the answer
  {{ transcript }}

  ## Result
  Reward: {{ reward }}. {{ ending }}
  {%- if feedback %}
  {{ feedback }}
  {%- endif %}
  {%- if memory %}

  ## Guidance that helped with another question
  {{ memory }}
  {%- endif %}

  Find where it went wrong: a fact that was never looked up, a poor query, a misread passage, or an answer in the wrong form.
  Then write guidance
  {%- if replace %}, between <prompt> and </prompt>. It replaces the instructions above, so repeat how to search{% endif %}.
  Say how to break such a question into searches, how to check the evidence, and how to word the answer. Do not guess the answer.

replaced: |-
  {{ lesson }}

  When you know the answer, end your reply with this line, and keep it as short as you can:
  answer: your final answer
