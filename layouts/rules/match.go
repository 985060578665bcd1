package rules

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/tensor"
)

// group is the logical tensors that one rule stores together: one tensor or several fused ones, and
// the same tensors of every expert if the rule has experts.
type group struct {
	*rule
	form    *form
	words   []string // what the wildcards stand for
	experts int      // 1 if the rule has none
}

// groupKey tells groups apart.
type groupKey struct {
	form  *form
	words string
}

func (g *group) key() groupKey { return groupKey{g.form, strings.Join(g.words, "\x00")} }

func (g *group) logicalName(part, expert int) string {
	return g.form.logical[part].fill(g.words, expert)
}

// storedName names a part of an expert's shard, on ranks that hold perRank experts each.
func (g *group) storedName(part, expert, perRank int) string {
	p := g.form.stored[part]
	if p.expert == localExpert {
		expert %= perRank
	}
	return p.fill(g.words, expert)
}

func (g *group) errorf(err error) error { return g.at.errorf("%s: %w", g.logicalName(0, 0), err) }

// member is a tensor's place in its group.
type member struct {
	*group
	part, expert int
	isOffset     bool // a stored offset tensor; part is then the index of its split
}

// byLogicalName matches a name against the rule. The member's group is a new one.
func (r *rule) byLogicalName(name string) (member, bool) {
	return r.search(name, func(f *form) []pattern { return f.logical })
}

// byStoredName is byLogicalName for a name in a rank's file.
func (r *rule) byStoredName(name string) (member, bool) {
	for i, s := range r.splits {
		if s.offset == nil {
			continue
		}
		if c, ok := s.offset.match(name); ok {
			return member{group: &group{rule: r, form: &r.forms[0], words: c.words}, part: i, isOffset: true}, true
		}
	}
	if r.carry {
		return member{}, false
	}
	return r.search(name, func(f *form) []pattern { return f.stored })
}

func (r *rule) search(name string, patterns func(*form) []pattern) (member, bool) {
	for i := range r.forms {
		for part, p := range patterns(&r.forms[i]) {
			if c, ok := p.match(name); ok {
				return member{group: &group{rule: r, form: &r.forms[i], words: c.words}, part: part, expert: c.expert}, true
			}
		}
	}
	return member{}, false
}

// findRule finds the one rule that takes a name.
func (l *Layout) findRule(name string, takes func(*rule, string) (member, bool)) (member, error) {
	var found member
	for _, r := range l.rules {
		if m, ok := takes(r, name); ok && found.group != nil {
			return m, r.at.errorf("%s is matched by this rule and by the one at line %d; only one may match", name, found.at.line)
		} else if ok {
			found = m
		}
	}
	if found.group == nil && l.fallback != nil {
		found, _ = takes(l.fallback, name)
	}
	if found.group == nil {
		return found, l.rulesAt.errorf("no rule matches %s; add one, or `otherwise: replicate`", name)
	}
	return found, nil
}

// matching is the rules applied to the names of a state dict.
type matching struct {
	shapes  map[string]tensor.Shape
	members map[string]member
	groups  []*group // those that are stored, in the order of their names
	carried []string
}

func (l *Layout) match(shapes map[string]tensor.Shape) (*matching, error) {
	m := &matching{shapes: shapes, members: map[string]member{}}
	groups, used := map[groupKey]*group{}, map[*rule]bool{}
	for _, name := range slices.Sorted(maps.Keys(shapes)) {
		found, err := l.findRule(name, (*rule).byLogicalName)
		if err != nil {
			return nil, err
		}
		used[found.rule] = true
		if known := groups[found.key()]; known != nil {
			found.group = known
		} else if found.carry {
			m.carried = append(m.carried, name)
		} else {
			groups[found.key()], m.groups = found.group, append(m.groups, found.group)
		}
		found.experts = max(found.experts, found.expert+1)
		m.members[name] = found
	}
	for _, r := range l.rules {
		if !used[r] && !r.optional && !r.carry {
			return nil, matchesNothing(r.at, r.forms[0].logical[0])
		}
	}
	if len(m.groups) == 0 {
		return nil, l.rulesAt.errorf("no rule stores any of the %d tensors", len(shapes))
	}
	return m, m.checkGroups()
}

func matchesNothing(at position, p pattern) error {
	return at.errorf("%q matches no tensor; correct it, or add `optional: true`", p.text)
}

// checkGroups requires every part of every expert, and that experts are alike.
func (m *matching) checkGroups() error {
	for _, g := range m.groups {
		for i := range g.experts * len(g.form.logical) {
			part, expert := i%len(g.form.logical), i/len(g.form.logical)
			name, first := g.logicalName(part, expert), g.logicalName(part, 0)
			if found, ok := m.members[name]; !ok || found.group != g || found.part != part {
				return g.at.errorf("%s is missing beside the other tensors that this rule stores with it", name)
			}
			if !m.shapes[name].Equal(m.shapes[first]) {
				return g.at.errorf("%s has shape %v, but %s has %v", name, m.shapes[name], first, m.shapes[first])
			}
		}
	}
	return nil
}

// explain says which rule took each tensor.
func (m *matching) explain() map[string]string {
	rules := make(map[string]string, len(m.members))
	for name, found := range m.members {
		rules[name] = fmt.Sprint(found.at, " ", found.form.logical[found.part].text)
	}
	return rules
}
