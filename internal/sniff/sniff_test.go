package sniff_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/sniff"
)

func TestFailedDownload(t *testing.T) {
	for head, want := range map[string]string{
		"version https://git-lfs.github.com/spec/v1\n": "is a Git LFS pointer, not a config",
		"\ufeff\n<!DOCTYPE html>":                      "is an HTML page",
		"<?xml version":                                "XML page",
		"<\x00\x00\x00\x00\x00\x00\x00{":               "<nil>",
		`{"a": "<html>"}`:                              "<nil>",
		"":                                             "<nil>",
	} {
		if got := fmt.Sprint(sniff.FailedDownload([]byte(head), "a config")); !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %s", head, got, want)
		}
	}
}
