// Package sniff recognises what a failed download leaves in place of a file.
package sniff

import (
	"bytes"
	"fmt"
)

// FailedDownload returns an error if a file's first bytes are those of a Git LFS pointer or a web page.
// want says what the file should have been, such as "a config".
func FailedDownload(head []byte, want string) error {
	const again = "the download failed or needed a login: download it again"
	text := bytes.ToLower(bytes.TrimLeft(head[:min(len(head), 512)], "\ufeff \t\r\n"))
	starts := func(prefix string) bool { return bytes.HasPrefix(text, []byte(prefix)) }
	switch {
	case starts("version https://git-lfs"):
		return fmt.Errorf("is a Git LFS pointer, not %s; run `git lfs pull`", want)
	case starts("<?xml"):
		return fmt.Errorf("is an HTML or XML page, not %s; %s", want, again)
	case starts("<") && !bytes.Contains(text, []byte{0}): // a binary header may begin with that byte too
		return fmt.Errorf("is an HTML page, not %s; %s", want, again)
	}
	return nil
}
