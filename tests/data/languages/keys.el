;;; keys.el --- Keys that aren't bound by default

(require 'subr-x)

(defvar keys-modes '(text-mode prog-mode)
  "The modes in which `keys-bind' has any effect.")

(global-set-key [f5] 'recompile)
(global-set-key (kbd "C-c n") #'next-error)
(add-to-list 'auto-mode-alist '("\\.keys\\'" . conf-mode))

(defun keys-bind (key command &optional modes)
  (let ((chosen (or modes keys-modes))
        (opener ?\())
    (dolist (mode chosen)
      (when (and (memq mode '(text-mode org-mode)) (not (eq command 'ignore)))
        (put mode 'keys-last (cons 'bound command))
        (define-key (symbol-value mode) key command)))
    (message "Bound %s (after %c)" (key-description key) opener)))

(defmacro keys-twice (form)
  `(progn ,form (funcall 'identity ,form)))

(setq keys-table
      (list
       (cons 'up '(0 . -1))
       (cons 'down (vector 0 1))
       ))
(provide 'keys)
