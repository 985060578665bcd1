package render

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"encoding/xml"

	"github.com/moeckpt/moeckpt/verify/internal/outcome"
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
func (r *Document) WriteJUnit(w io.Writer) error {
	suite := junitSuite{Name: r.Title, Output: strings.Join(append(slices.Clone(r.Notes), r.Verdict), "\n")}
	for _, result := range r.Checks {
		c := junitCase{Class: "moeckpt.checks", Name: result.Check, Output: result.Summary}
		if result.Incomplete {
			c.Skipped = &junitMessage{Message: result.Summary}
			suite.Skipped++
		}
		suite.add(c, r.findingsOf(result.Check))
	}
	for _, layer := range r.Layers {
		findings := slices.DeleteFunc(slices.Clone(r.Findings), func(f outcome.Finding) bool { return f.Layer == nil || *f.Layer != layer.Layer })
		suite.add(junitCase{Class: "moeckpt.layers", Name: fmt.Sprint("layer ", layer.Layer)}, findings)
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

func (s *junitSuite) add(c junitCase, findings []outcome.Finding) {
	if len(findings) > 0 {
		var lines []string
		for _, f := range findings {
			lines = append(lines, linesOf(f)...)
		}
		c.Failure = &junitMessage{lines[0], strings.Join(lines, "\n")}
		s.Failures++
	}
	s.Tests++
	s.Cases = append(s.Cases, c)
}
