package rules

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// formatVersion changes when a file that is valid today would come to mean something else.
const formatVersion = 1

var paramName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// parser turns YAML into a Layout. It reports every mistake that shows without a checkpoint.
type parser struct {
	walker
	layout   *Layout
	patterns int
}

// Parse reads the text of a rule file. Messages refer to it by name.
func Parse(name string, text []byte) (*Layout, error) {
	if len(text) > maxText {
		return nil, fmt.Errorf("%s: the limit for a rule file is %d bytes", name, maxText)
	}
	text, err := toUTF8(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	l := &Layout{name: name, text: text, axes: []axis{tp}, defaults: map[string]int{}}
	root, err := document(name, l.text)
	if err != nil {
		return nil, err
	}
	p := parser{walker: walker{name: name}, layout: l}
	if p.file(root); p.err != nil {
		return nil, p.err
	}
	return l, nil
}

func (p *parser) file(root *yaml.Node) {
	// The version comes first, since a later format may have keys that this one lacks.
	p.entries(root, "the rule file", func(key string, keyNode, value *yaml.Node) {
		if key == "format" && p.number(value, 1) != formatVersion {
			p.failf(keyNode, "format %s needs a later moeckpt; this one reads format %d", resolved(value).Value, formatVersion)
		}
		if key == "rules" {
			p.layout.rulesAt = p.at(keyNode)
		}
	})
	fields := p.fields(root, "the rule file", "format", "grid", "file", "under", "params", "rules", "otherwise", "modules")
	if fields["format"] == nil {
		p.failf(root, "a rule file begins with `format: %d`", formatVersion)
	}
	l := p.layout
	if fields["grid"] != nil {
		l.axes = p.axes(fields["grid"], []axis{tp, tp2, ep})
	}
	p.fileTemplate(p.need(root, fields, "file"))
	if l.under = p.text(fields["under"]); l.under != "" && l.file.isSafetensors() {
		p.failf(fields["under"], "under applies to torch files; a safetensors file has no nesting")
	}
	p.entries(fields["params"], "params", p.param)
	for _, n := range p.list(p.need(root, fields, "rules"), maxPatterns) {
		l.rules = append(l.rules, p.rule(n))
	}
	if n := fields["otherwise"]; n != nil {
		all := []pattern{p.compile(n, "*")}
		carry := p.choice(n, "treatment", "replicate", "carry") == "carry"
		l.fallback = &rule{at: p.at(n), forms: []form{{all, all}}, carry: carry}
	}
	for _, n := range p.list(fields["modules"], maxPatterns) {
		l.modules = append(l.modules, p.module(n))
	}
}

func (p *parser) fileTemplate(n *yaml.Node) {
	text := p.text(n)
	if p.err != nil {
		return
	}
	var err error
	if p.layout.file, err = compileFileTemplate(text, p.layout.axes); err != nil {
		p.failf(n, "%v", err)
	}
}

func (p *parser) param(name string, key, value *yaml.Node) {
	if !paramName.MatchString(name) || slices.Contains(axisNames, name) {
		p.failf(key, "%q cannot name a parameter: use letters, digits and _, and not the name of a grid axis", name)
	}
	p.layout.defaults[name] = 0
	if !isNull(value) {
		p.layout.defaults[name] = p.number(value, 1)
	}
}

func (p *parser) axes(n *yaml.Node, valid []axis) []axis {
	var axes []axis
	for _, item := range p.list(n, maxList) {
		a := axis(slices.Index(axisNames, p.choice(item, "grid axis", namesOf(valid)...)))
		if p.err != nil {
			break
		}
		if slices.Contains(axes, a) {
			p.failf(item, "%v is listed twice", a)
		}
		axes = append(axes, a)
	}
	return axes
}

func (p *parser) quantity(n *yaml.Node) quantity {
	name := p.text(n)
	if !paramName.MatchString(name) {
		return quantity{number: p.number(n, 1)}
	}
	if _, ok := p.layout.defaults[name]; !ok {
		p.failf(n, "%s is not declared under params, which has: %s", name, p.layout.paramNames())
	}
	return quantity{param: name}
}

func (l *Layout) paramNames() string {
	if len(l.defaults) == 0 {
		return "none"
	}
	return strings.Join(slices.Sorted(maps.Keys(l.defaults)), " ")
}

func (p *parser) compile(n *yaml.Node, text string) pattern {
	if p.patterns++; p.patterns > maxPatterns {
		p.failf(n, "the limit for a rule file is %d patterns", maxPatterns)
	}
	if p.err != nil {
		return pattern{}
	}
	compiled, err := compilePattern(text)
	if err != nil {
		p.failf(n, "%v", err)
	}
	return compiled
}

// patternList compiles a pattern or a list of them, each with a suffix added.
func (p *parser) patternList(n *yaml.Node, suffix string) []pattern {
	var patterns []pattern
	for _, item := range p.list(n, maxList) {
		patterns = append(patterns, p.compile(item, p.text(item)+suffix))
	}
	return patterns
}

// sameWildcards requires patterns to have the same wildcards, so that a name can be rewritten either way.
func (p *parser) sameWildcards(n *yaml.Node, first pattern, others ...pattern) {
	for _, other := range others {
		if !slices.Equal(first.wildcards, other.wildcards) {
			p.failf(n, "%q must have the wildcards of %q, in the same order, so that each name can be made from the other", other.text, first.text)
		}
	}
}

// sameExperts requires that patterns number experts in one way, or not at all.
func (p *parser) sameExperts(n *yaml.Node, patterns []pattern) {
	for _, other := range patterns {
		if other.expert != patterns[0].expert {
			p.failf(n, "%q and %q must number experts in the same way", patterns[0].text, other.text)
		}
	}
}
