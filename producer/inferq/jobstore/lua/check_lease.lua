-- Whether a worker may still write the outputs of each job or part.
local answers = {}
for index, each in ipairs(a.asked) do answers[index] = may_write(each[1], each[2]) and 1 or 0 end
return answers
