package rules

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// The placeholders for an expert's number: in the whole model, and among those of its rank.
const (
	globalExpert = "{expert}"
	localExpert  = "{local}"
)

var patternToken = regexp.MustCompile(`\*+|\{[^{}*]*\}|[{}]|[^*{}]+`)

// pattern is a tensor name with wildcards. It both matches names and makes them.
type pattern struct {
	text      string
	tokens    []string
	wildcards []string // each * and {a,b}, in order
	expert    string   // globalExpert, localExpert or ""
	regexp    *regexp.Regexp
}

// capture is what the wildcards of a pattern stood for in a name.
type capture struct {
	words  []string
	expert int
}

func compilePattern(text string) (pattern, error) {
	p := pattern{text: text, tokens: patternToken.FindAllString(text, -1)}
	if text == "" {
		return p, errors.New("the pattern is empty")
	}
	var source strings.Builder
	for _, token := range p.tokens {
		switch {
		case token == globalExpert || token == localExpert:
			if p.expert != "" {
				return p, fmt.Errorf("%q has two experts' numbers", text)
			}
			p.expert = token
			source.WriteString(`(?P<expert>0|[1-9][0-9]{0,8})`)
		case token[0] == '*':
			p.wildcards = append(p.wildcards, "*")
			source.WriteString(`(.*?)`)
		case token[0] == '{' && strings.Contains(token, ","):
			choices := strings.ReplaceAll(token[1:len(token)-1], " ", "")
			p.wildcards = append(p.wildcards, "{"+choices+"}")
			source.WriteString("(" + strings.ReplaceAll(regexp.QuoteMeta(choices), ",", "|") + ")")
		case strings.ContainsAny(token, "{}"):
			return p, fmt.Errorf("unknown wildcard %q in %q; valid: * {a,b} %s %s", token, text, globalExpert, localExpert)
		default:
			source.WriteString(regexp.QuoteMeta(token))
		}
	}
	var err error
	p.regexp, err = regexp.Compile(`(?s)^` + source.String() + `$`)
	return p, err
}

func (p pattern) match(name string) (capture, bool) {
	var c capture
	groups := p.regexp.FindStringSubmatch(name)
	for i := 1; i < len(groups); i++ {
		if p.regexp.SubexpNames()[i] == "" {
			c.words = append(c.words, groups[i])
		} else {
			c.expert, _ = strconv.Atoi(groups[i]) // at most nine digits
		}
	}
	return c, groups != nil
}

// fill is the inverse of match.
func (p pattern) fill(words []string, expert int) string {
	var name strings.Builder
	for _, token := range p.tokens {
		switch {
		case token == p.expert:
			name.WriteString(strconv.Itoa(expert))
		case token[0] == '*' || token[0] == '{':
			name.WriteString(words[0])
			words = words[1:]
		default:
			name.WriteString(token)
		}
	}
	return name.String()
}
