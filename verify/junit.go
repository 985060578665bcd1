package verify

import (
	"encoding/xml"
	"fmt"
	"io"
	"slices"
	"strings"
)

type junitSuite struct {
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Cases    []junitCase `xml:"testcase"`
	Output   string      `xml:"system-out,omitempty"`
}

type junitCase struct {
	Class   string        `xml:"classname,attr"`
	Name    string        `xml:"name,attr"`
	Failure *junitMessage `xml:"failure"`
	Skipped *junitMessage `xml:"skipped"`
	Output  string        `xml:"system-out,omitempty"`
}

type junitMessage struct {
	Message string `xml:"message,attr"`
	Detail  string `xml:",chardata"`
}

// WriteJUnit writes the report as JUnit XML, with a test case for each check and for each layer that ran.
func (r *Report) WriteJUnit(w io.Writer) error {
	suite := junitSuite{Name: r.title(), Output: strings.Join(append(r.notes(), r.verdict()), "\n")}
	for _, result := range r.Checks {
		c := junitCase{Class: "moeckpt.checks", Name: string(result.Check), Output: result.Summary}
		if result.Status == Skipped || result.Status == Stopped {
			c.Skipped = &junitMessage{Message: result.Summary}
			suite.Skipped++
		}
		suite.add(c, r.findingsOf(result.Check))
	}
	if r.Forward != nil {
		for _, layer := range r.Forward.Layers {
			findings := slices.DeleteFunc(slices.Clone(r.Findings), func(f Finding) bool { return f.Layer == nil || *f.Layer != layer.Layer })
			suite.add(junitCase{Class: "moeckpt.layers", Name: fmt.Sprint("layer ", layer.Layer)}, findings)
		}
	}
	text, err := xml.MarshalIndent(struct {
		XMLName xml.Name   `xml:"testsuites"`
		Suite   junitSuite `xml:"testsuite"`
	}{Suite: suite}, "", "  ")
	if err != nil {
		return err
	}
	return writePrintable(w, xml.Header+string(text)+"\n")
}

func (s *junitSuite) add(c junitCase, findings []Finding) {
	if len(findings) > 0 {
		var lines []string
		for _, f := range findings {
			lines = append(lines, f.lines()...)
		}
		c.Failure = &junitMessage{lines[0], strings.Join(lines, "\n")}
		s.Failures++
	}
	s.Tests++
	s.Cases = append(s.Cases, c)
}

// title names what was compared.
func (r *Report) title() string {
	return strings.Join(slices.DeleteFunc([]string{r.A, r.B, r.Expect}, func(name string) bool { return name == "" }), " against ")
}
